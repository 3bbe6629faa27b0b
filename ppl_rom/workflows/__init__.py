"""What needs both inference and reduced models."""
