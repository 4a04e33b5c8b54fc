"""What a model is: the base classes, what a model may declare, its symmetries, and the types of its results."""
