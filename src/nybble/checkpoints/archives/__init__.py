"""Archives written by torch.save, read as data and without torch."""
