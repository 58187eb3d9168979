# The program that writes MP4 and GIF. `make` installs it where PATH has none with x264.
channels:
  - conda-forge
dependencies:
  - ffmpeg=*=gpl*
