"""What the commands do. `muster` exports the public part."""
