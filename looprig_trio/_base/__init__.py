"""Small things that every layer uses: closed sets of strings, text from outside, extras, and Ctrl-C protection.

Nothing here imports the rest of the package.
"""
