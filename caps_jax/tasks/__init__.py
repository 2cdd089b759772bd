"""What a network is trained to do: the losses and the scores of each task."""
