"""What any command needs: settings, errors, signals, memory, and writing to files and terminals."""
