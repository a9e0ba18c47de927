"""`patch`: replaces the norm layers of a model, and fuses their activations."""
