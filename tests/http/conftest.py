from tests.api_fixtures import client, scripted, server, submitted, thinking_folder, tiny_folder  # noqa: F401
