"""Reads LoRAs and their kin, for merging at export and for swapping at run time."""
