"""The database: connections, migrations, and a module of tables for each thing that is stored."""
