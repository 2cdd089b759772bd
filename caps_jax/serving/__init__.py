"""What a trained run is used for: predicting and exporting."""
