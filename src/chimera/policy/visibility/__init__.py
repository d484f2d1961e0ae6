"""What a guest sees of this host's files, worked out from a policy at each start.

In order: `real_paths` resolves the policy's paths, `shown_paths` closes homes and drives but for
the project and its tools, `hidden_paths` finds the credentials and the --hide paths, and
`blanked_files` makes copies of settings files without their secrets.
"""
