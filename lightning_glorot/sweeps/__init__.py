"""Many fits side by side, which survive a kill."""
