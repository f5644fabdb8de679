"""The parts that models are made of. Each loads its weights when built, then calls ops."""
