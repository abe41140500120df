"""The one way to run a block of layers under a plan, and a stack of blocks under a schedule."""
