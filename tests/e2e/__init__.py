"""Tests of the edges, by topic, with real workers, clients, engines and stores."""
