"""What a trained run is used for: predicting, evaluating and exporting."""
