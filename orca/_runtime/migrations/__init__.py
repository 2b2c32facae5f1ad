"""Turns what earlier releases stored into what today's code reads.

A reader passes what it has parsed through the ``upgrade`` function for its kind of file, and from
there on sees only today's layout. Those functions leave today's layout as it is.
"""
