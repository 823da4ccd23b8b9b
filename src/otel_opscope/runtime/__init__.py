"""Runs the process's side of things: settings, start, fork and exit, export threads and the port.

`process` ties it together. `attach` has the ways into an unchanged program, `tree` joins many
processes, and `history` and `recording` serve `opscope why` and `opscope record`.
"""
