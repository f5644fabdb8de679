from foveal.cli.serve import flags_from_file as flags_from_file
