"""`workspace sync`: moves a workspace's changes onto a new pin of the host.

`files` merges the work tree and `commits` the repository, both into a copy of the tree. `sequence`
then puts that copy in place as a rollback would, so a sync happens whole or not at all.
"""
