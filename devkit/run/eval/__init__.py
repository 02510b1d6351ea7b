"""`devkit eval`: perplexity on any data, and benchmarks through lm-eval.

May import `inference`, the files of run itself and the lower layers.
"""
