"""A stand-in for the package that Enflame's Paddle plug-in installs."""
