"""The report as one web page.

`view` turns a profile into JSON, with every figure worked out and the roofline plotted.
`document` puts that in a file with the scripts of `assets/`, which only lay it out.
"""
