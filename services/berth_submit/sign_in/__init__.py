"""People who sign in through an OIDC provider. A mesh without one imports only `servicer`."""
