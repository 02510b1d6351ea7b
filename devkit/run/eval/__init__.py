"""`devkit eval`: perplexity on any data, and benchmarks through lm-eval.

May import `inference` and the lower layers.
"""
