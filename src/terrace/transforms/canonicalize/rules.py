"""The table that each dialect's file adds its rules to."""

from terrace.ir.rewrite import Rules

CANONICAL = Rules()
