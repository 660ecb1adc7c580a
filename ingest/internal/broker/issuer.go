package broker

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"
)

const (
	// defaultTokenLife is assumed of a token that comes with no expires_in.
	defaultTokenLife = time.Minute
	issuerTimeout    = 10 * time.Second
	issuerRetry      = time.Second
)

// issuer gets tokens with OAuth's client credentials grant, and shares each among a source's connections.
type issuer struct {
	config clientcredentials.Config
	web    *http.Client

	asking            chan struct{} // a lock on the rest
	current           string
	err               error // of the last request
	renewAt, expireAt time.Time
}

// newIssuer's errors do not quote the URL, which may hold a secret.
func newIssuer(o *OAuth, insecure bool) (*issuer, error) {
	address, err := url.Parse(o.TokenURL)
	switch {
	case err != nil || address.Hostname() == "" || address.Scheme != "https" && address.Scheme != "http":
		return nil, errors.New("sasl.token_url: want a URL that starts with https://")
	case o.ClientID == "" || o.ClientSecret == "":
		return nil, errors.New("sasl.token_url needs both client_id and client_secret, under sasl")
	case address.Scheme == "http" && !isLoopback(address.Hostname()) && !insecure:
		return nil, errors.New("sasl.token_url: the client secret would cross the network in clear text. " +
			"Use https, or set sasl.insecure to true if that is meant")
	}
	return &issuer{
		config: clientcredentials.Config{
			ClientID: o.ClientID, ClientSecret: o.ClientSecret, TokenURL: o.TokenURL, Scopes: strings.Fields(o.Scope),
			AuthStyle: oauth2.AuthStyleInHeader, // as Kafka's own clients send them
		},
		web: &http.Client{
			Timeout:   issuerTimeout,
			Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true},
			// A redirect would send the secret to an address that was never checked.
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
		asking: make(chan struct{}, 1),
	}, nil
}

// token asks for a new one after three quarters of the last one's life. If that fails, the last one serves until it expires.
func (i *issuer) token(ctx context.Context) (string, error) {
	select {
	case i.asking <- struct{}{}:
		defer func() { <-i.asking }()
	case <-ctx.Done():
		return "", ctx.Err()
	}
	if time.Now().After(i.renewAt) {
		err := i.renew(ctx)
		if ctx.Err() != nil {
			return "", ctx.Err()
		}
		if i.err = err; err != nil {
			i.renewAt = time.Now().Add(issuerRetry)
		}
	}
	if i.err != nil && time.Now().After(i.expireAt) {
		return "", i.err
	}
	return i.current, nil
}

func (i *issuer) renew(ctx context.Context) error {
	asked := time.Now()
	issued, err := i.config.Token(context.WithValue(ctx, oauth2.HTTPClient, i.web))
	if err != nil {
		return fmt.Errorf("sasl.token_url: %w", withoutSecrets(err))
	}
	token, err := checkToken("the access_token from sasl.token_url", issued.AccessToken)
	if err != nil {
		return err
	}
	life := defaultTokenLife
	if !issued.Expiry.IsZero() {
		life = issued.Expiry.Sub(asked)
	}
	i.current, i.renewAt, i.expireAt = token, asked.Add(life/4*3), asked.Add(life)
	return nil
}

// oauthErrorCode matches codes such as invalid_client.
var oauthErrorCode = regexp.MustCompile(`^(invalid|unauthorized|unsupported|access)_[a-z_]+$`)

// withoutSecrets leaves out the URL and the reply's body, which may repeat the request.
func withoutSecrets(err error) error {
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		status := fmt.Sprint(refusal.Response.StatusCode, " ", oauthErrorCode.FindString(refusal.ErrorCode))
		return fmt.Errorf("it answered %s: check the URL, client_id, client_secret and scope", strings.TrimSpace(status))
	}
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return failure.Err
	}
	return errors.New("its reply is not JSON with an access_token")
}
