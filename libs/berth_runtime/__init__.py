"""What every service needs: configuration, servers, channels, identity and tracing."""
