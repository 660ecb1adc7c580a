package tensor

import "slices"

// anyName is a tensor's flattened name. The JSON reader keeps one as bytes, and a conversion would allocate for each value.
type anyName interface{ string | []byte }

// ignored reports whether name is one of the keys, or lies under one.
func ignored[N anyName](keys []string, name N) bool {
	for _, key := range keys {
		if string(name) == key || under(name, key) {
			return true
		}
	}
	return false
}

// partlyIgnored reports whether one of the keys lies under name.
func partlyIgnored(keys []string, name []byte) bool {
	return slices.ContainsFunc(keys, func(key string) bool { return under(key, name) })
}

// under reports whether name is parent followed by a dot and anything else.
func under[N, P anyName](name N, parent P) bool {
	return len(name) > len(parent) && name[len(parent)] == '.' && string(name[:len(parent)]) == string(parent)
}
