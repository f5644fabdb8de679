"""The one client that every way in uses: admission, preparation, replicas and delivery."""
