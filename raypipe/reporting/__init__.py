"""Stored results as figures and one offline page.

A part of the page is a function from a `Source` to blocks. `page` lists the parts and draws them.
"""
