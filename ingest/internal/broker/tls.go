package broker

import (
	"crypto/tls"
	"fmt"

	"github.com/replayring/replayring/internal/textfile"
)

// TLS encrypts the connections to the brokers. The zero value trusts the system's authorities.
type TLS struct {
	CAFile     string `json:"ca_file,omitempty"`   // PEM authorities to trust in place of the system's
	CertFile   string `json:"cert_file,omitempty"` // with KeyFile, a client certificate
	KeyFile    string `json:"key_file,omitempty"`
	ServerName string `json:"server_name,omitempty"` // the name to verify in place of each broker's host
}

func (t *TLS) config() (*tls.Config, error) {
	config := &tls.Config{ServerName: t.ServerName}
	if t.CAFile != "" {
		var err error
		if config.RootCAs, err = textfile.Authorities(t.CAFile); err != nil {
			return nil, fmt.Errorf("tls.ca_file: %w", err)
		}
	}
	if t.CertFile != "" || t.KeyFile != "" {
		pair, err := textfile.KeyPair(t.CertFile, t.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("tls.cert_file %q and tls.key_file %q: %w", t.CertFile, t.KeyFile, err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
