"""Pictures of what a model has learnt."""
