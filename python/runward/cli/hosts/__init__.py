"""Agent hosts: routing their shells through runward, and giving them its tools.

`docs/design/hosts.md` explains the route for each host.
"""
