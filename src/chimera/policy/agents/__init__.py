"""What each coding agent needs: its files, its logins and its API."""
