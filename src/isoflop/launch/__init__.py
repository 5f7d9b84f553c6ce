"""Workers on one machine: starts them through `accelerate launch`, feeds them tasks and replaces dead ones."""
