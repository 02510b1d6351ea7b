from devkit.core.quiet import hide_torchao_from_transformers

hide_torchao_from_transformers()  # here, because it must come before any of transformers' model classes is imported
