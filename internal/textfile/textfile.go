// Package textfile reads users' text, such as JSON, secrets and certificates, as their editors save them.
package textfile

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode returns a copy of some text as UTF-8, with no byte-order mark.
func Decode(saved []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), saved)
	// The library puts U+FFFD in place of broken UTF-16, which would change a user's string in silence.
	if !bytes.HasSuffix(saved, text) && bytes.Contains(text, []byte("\ufffd")) {
		return nil, errors.New("its UTF-16 has half a surrogate pair, an odd length or U+FFFD; save it as UTF-8")
	}
	return text, err
}

// Read returns a file's text as Decode does.
func Read(path string) ([]byte, error) {
	saved, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	text, err := Decode(saved)
	if err != nil {
		return nil, fmt.Errorf("%q is not text: %w", path, err)
	}
	return text, nil
}

// Authorities reads the PEM certificates to trust.
func Authorities(path string) (*x509.CertPool, error) {
	text, err := Read(path)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%q holds no PEM certificate", path)
	}
	return pool, nil
}

// KeyPair reads a PEM certificate chain and its key.
func KeyPair(chainPath, keyPath string) (tls.Certificate, error) {
	chain, err := Read(chainPath)
	if err != nil {
		return tls.Certificate{}, err
	}
	key, err := Read(keyPath)
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(chain, key)
}
