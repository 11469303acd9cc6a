"""Named axes, their groups and collectives, the records of parameters, and random streams."""
