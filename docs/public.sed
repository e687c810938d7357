# Keeps what is not public out of the API reference: the members after a note that says so, friends, and std::hash.
/^  \/\/ (The rest is for|For the engine|For CudaDevice)/,/^( private:|\};)/ {
  /^( private:|\};)/! s/.*//
}
s/^  friend .*;$//
/^struct std::hash/,/^\};/ s/.*//
