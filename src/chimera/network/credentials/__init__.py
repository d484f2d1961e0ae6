"""The secrets and logins that the network puts into requests, and that guests never see."""
