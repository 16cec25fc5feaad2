"""The release number, which also keys every cache."""

VERSION = "0.1.0"
