"""Turns the record of a finished run into its tables, pictures and report.html."""
