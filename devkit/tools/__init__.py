"""What the doctor, plan, compare and plot commands do."""
