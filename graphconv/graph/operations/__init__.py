"""The primitives. Each says how it simplifies, fuses, lies in memory and becomes nodes."""
