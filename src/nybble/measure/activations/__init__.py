"""How often a ReLU model's neurons fire, and how that splits them into hot and cold."""
