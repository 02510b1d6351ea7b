"""`make bench-stacks`: one rank of a large job on the null GPU, for devkit and for torchtitan."""
