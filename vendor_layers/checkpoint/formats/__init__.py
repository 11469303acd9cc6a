"""The files of each format, as plain data and bytes. Does not import Paddle."""
