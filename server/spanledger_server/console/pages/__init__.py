"""The page handlers, one module per topic. Every `@define_page` function in this package is served.

`alerts.py` is the smallest example.
"""
