"""What Muster stores: plans, states and the layout of a run folder. Standard library only."""
