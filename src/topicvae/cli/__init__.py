"""The `topicvae` command. `main` assembles the parser from the other modules, which group related commands.

Every module is imported to build the parser, so each lists its slow imports in `__lazy_modules__`.
"""
