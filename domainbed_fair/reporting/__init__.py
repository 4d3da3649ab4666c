"""From selected records to tables, figures and the HTML report. Nothing here imports torch."""
