"""How tensorkiln keeps things on disk: the container that saved models and the cache share. Private."""
