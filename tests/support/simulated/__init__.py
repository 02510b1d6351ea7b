"""An accelerator and a collective that run on the CPU, and refuse what real ones refuse."""
